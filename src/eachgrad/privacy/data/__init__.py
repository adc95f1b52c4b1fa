"""Reading the records, collating them into batches, and getting those to the device."""
