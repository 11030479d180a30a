"""What a JSON Schema means here, the same for an answer and for a tool's arguments in any format."""
