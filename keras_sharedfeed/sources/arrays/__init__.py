"""This folder reads arrays and data frames of any library, with a row for each sample."""
