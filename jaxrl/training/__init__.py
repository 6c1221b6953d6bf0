"""The host loop, which joins the compiled programs to the run folder."""
