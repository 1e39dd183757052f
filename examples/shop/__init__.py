"""An example shop. `jobs` is what a user of Duly writes; `demo` puts it through a bad day."""
