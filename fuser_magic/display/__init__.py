"""Shows a report: as text, as HTML, or as a widget."""
