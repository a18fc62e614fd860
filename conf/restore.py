from conf.runs import rebuild as rebuilt  # noqa: F401  HANDOVER
