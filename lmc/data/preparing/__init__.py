"""`lmc prepare`: a source is divided into tasks, each of which writes its own shards."""
