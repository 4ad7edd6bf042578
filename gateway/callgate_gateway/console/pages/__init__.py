"""One module for each part of the console. A handler takes a `Context` and gives a `Page` or a redirect."""
