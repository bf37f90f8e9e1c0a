"""Where a count of samples or tokens came from. A journal has these as the settings `<name>_source`."""

OPTION = "option"  # `samples_per_batch` or `tokens_per_batch`
TRAINER = "trainer"  # its own count, or its rule that the first axis is the samples
LOADER = "loader"  # its batch sampler or its `batch_size`
BATCH = "batch"  # it states its size, or has only one axis that could be it
BOUNDARIES = "boundaries"  # of the sequences in packed rows
MASK = "mask"
PAD_ID = "pad_id"
LABELS = "labels"
LENGTH = "length"  # of rows that show no padding

GUESS = "guess"
DISPUTED = "disputed"  # two sources disagree

UNSURE = frozenset({GUESS, DISPUTED})  # such a count drives no finding, verdict or exit code
