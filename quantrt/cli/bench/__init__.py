"""`quantrt bench`: where the time of a request goes."""
