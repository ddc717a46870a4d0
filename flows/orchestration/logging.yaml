# Prefect's logging settings under `rollmill run`. Incremental ones leave every handler as it is.
version: 1
incremental: true
loggers:
  prefect:
    level: "${PREFECT_LOGGING_LEVEL}"
