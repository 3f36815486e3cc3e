"""The data behind each tab of the widget. All of it is JSON-ready, and none of it needs a notebook."""
