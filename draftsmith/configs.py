from conf.compose import compose_config  # noqa: F401  HANDOVER
