"""Arrays and data frames of any library, as columns with a row for each sample."""
