# An edit reaches the pods and is reloaded, with no restart. A new key also needs a line under `items` in gateway.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: callgate
data:
  callgate.yaml: |
    state_dir: /var/lib/callgate/state
    store: "${REDIS_URL}"
    audit: {database: "${DATABASE_URL}"}
    linger: 10s
    telemetry: {log_format: json}

    agents:
      analyst: {key: "${ANALYST_KEY}", roles: [reader]}
    operators:
      admin: {key: "${ADMIN_KEY}", role: admin}

    upstreams:
      sales: {url: "${SALES_URL}", timeout: 30s}
  tools.yaml: |
    - name: get_order
      description: Look up one order.
      upstream: sales
      http: {method: GET, path: "/orders/{id}"}
      input_schema:
        type: object
        properties: {id: {type: string}}
        required: [id]
  policy.yaml: |
    rules:
      - {id: readers, decision: allow, roles: [reader], tools: [get_order]}
