"""One module for each part of the console. A handler takes a `Visit` and gives a `Page` or a redirect."""
