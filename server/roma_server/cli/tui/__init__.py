"""The terminal face: `roma-mcp watch`. All text from runs passes through `inert` and is never read as markup."""
