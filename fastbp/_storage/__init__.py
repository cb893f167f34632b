"""Files and pickles, in the present format and from earlier ones."""
