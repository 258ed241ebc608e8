"""Images, video and audio. They are measured when data is opened, and decoded when a row is drawn."""
