"""Reading a run: one view model, shown as a terminal app, as plain text and as an HTML report."""
