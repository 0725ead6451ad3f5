version: 1
formatters:
  plain:
    format: "%(message)s"
handlers:
  console:
    class: logging.StreamHandler
    formatter: plain
    stream: ext://sys.stderr
root:
  level: WARNING
  handlers: [console]
loggers:
  anomaly:
    level: INFO
disable_existing_loggers: false
