# What compose.yaml mounts in each replica, beside the example tools and policies.
store: "${REDIS_URL}"
audit: {database: "${DATABASE_URL}"}

agents:
  analyst: {key: "${ANALYST_KEY}", roles: [reader, support]}
operators:
  admin: {key: "${ADMIN_KEY}", role: admin}

upstreams:
  sales: {url: "${SALES_URL}", timeout: 10s}
