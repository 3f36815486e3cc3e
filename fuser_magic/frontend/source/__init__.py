"""What can be known from the text of a cell or a function, before any value is seen."""
