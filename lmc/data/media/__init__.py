"""Pictures, video and audio in chats.

A record names its files (`samples`, `shards`, `files`). When data is opened, their headers say how many tokens each
takes (`expansion`), and that is cached with the text. The files are decoded only when a row is drawn (`rows`).
"""
