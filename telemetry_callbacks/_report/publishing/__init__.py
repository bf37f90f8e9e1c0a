"""From the ledger to records for sinks."""
