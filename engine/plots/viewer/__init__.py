"""The fit in a browser: `store` reads it, `page` draws it with Bokeh, and `server` serves that."""
