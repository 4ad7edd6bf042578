# A StatefulSet, so that a new pod gets the volume of the one before, and ships the records that it left.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: callgate
spec:
  replicas: 3
  serviceName: callgate
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: callgate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: callgate}
    spec:
      # At least `linger`, twice the longest `timeout`, and 30 s more.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: callgate}
      containers:
        - name: callgate
          image: registry.example.com/callgate:your-tag  # Built from the Dockerfile.
          ports:
            - {name: http, containerPort: 8080}
          env:
            - {name: SALES_URL, value: "http://sales:9000"}
          envFrom:
            - secretRef: {name: callgate}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 4
            timeoutSeconds: 3
            failureThreshold: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With no subPath, which would never see an edit.
            - {name: settings, mountPath: /deployment, readOnly: true}
            - {name: state, mountPath: /var/lib/callgate}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap:
            name: callgate
            items:
              - {key: callgate.yaml, path: callgate.yaml}
              - {key: tools.yaml, path: tools/tools.yaml}
              - {key: policy.yaml, path: policies/policy.yaml}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]  # Block storage: SQLite is not safe on a network file system.
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: callgate
spec:
  selector: {app.kubernetes.io/name: callgate}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: callgate
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: callgate}
