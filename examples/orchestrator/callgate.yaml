agents:
  orchestrator: {key: "${CALLGATE_KEY}"}

upstreams:
  bank:
    url: "${BANK_URL:-http://127.0.0.1:9000}"
