# Change the labels to your own. An ingress controller, a metrics scraper or an identity provider needs a rule too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: callgate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: callgate}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {callgate-client: "true"}
      ports: [{port: http}]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      ports: [{port: 6379}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: postgresql}
      ports: [{port: 5432}]
    - to:
        - podSelector:
            matchLabels: {callgate-upstream: "true"}
---
# An agent that can reach a tool directly is not governed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: callgate-upstreams
spec:
  podSelector:
    matchLabels: {callgate-upstream: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: callgate}
