"""Static analysis and rewriting of the source of a cell or a function. Nothing here looks at values."""
