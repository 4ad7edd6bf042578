# Fill in a copy outside version control, or have your secret manager make this. The gateway refuses empty values.
apiVersion: v1
kind: Secret
metadata:
  name: callgate
stringData:
  ANALYST_KEY: ""   # callgate key
  ADMIN_KEY: ""
  REDIS_URL: ""     # redis://:PASSWORD@redis:6379/0
  DATABASE_URL: ""  # postgresql://callgate:PASSWORD@postgres/callgate
