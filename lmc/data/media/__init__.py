"""Pictures, video and audio in chats.

A record names its files (`samples`, `shards`, `opening`). When data is opened, their headers say how many tokens each
takes (`placeholders`), and that is cached with the text (`rows`). They are decoded only when a row is drawn (`slots`).
"""
