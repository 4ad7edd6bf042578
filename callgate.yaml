# An example deployment. Paths are relative to this file. `callgate check` reports every fault in it.
listen: 127.0.0.1:8080
tools: tool_registry/definitions
policies: policies

# There is no default key. `callgate key` makes one, and its hash.
agents:
  analyst:
    key: "${ANALYST_KEY}"
    roles: [reader, support]

operators:
  admin:
    key: "${ADMIN_KEY}"
    role: admin

upstreams:
  # `callgate demo --service-only` runs this service.
  sales:
    url: "${SALES_URL:-http://127.0.0.1:9000}"
    # headers: {Authorization: "Bearer ${SALES_TOKEN}"}   # sent upstream, never shown to an agent
    timeout: 10s
    retry: {attempts: 3, backoff: 50ms}
    breaker: {failures: 3, cooldown: 2s}   # short, so that you can watch it recover; the default is 30s

  # An MCP server's tools are imported, and a rule must still allow them. They get the prefix "<upstream>_",
  # which this server's names (git_log, git_status) have already.
  # git:
  #   prefix: ""
  #   mcp: {command: [mcp-server-git, --repository, /srv/repo]}
