"""The HTTP server. What any protocol needs is here, and each protocol has a folder of its own."""
