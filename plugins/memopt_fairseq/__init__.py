"""Importing this registers every memopt optimizer with fairseq. It also serves as a `--user-dir`."""

from memopt_fairseq import compat

compat.import_fairseq()

from memopt_fairseq import registration  # noqa: E402

registration.register()
