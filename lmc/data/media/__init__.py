"""Images, video and audio. Headers are read when data is opened, and contents when a row is drawn."""
