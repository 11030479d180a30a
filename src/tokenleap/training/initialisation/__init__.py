"""The draft that a run starts from: a new one, or an existing one to adapt."""
