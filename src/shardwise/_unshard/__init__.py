"""Remote reads: one rank fetches the others' pieces, with no collective."""
