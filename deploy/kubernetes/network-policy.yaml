# The server never opens a connection, not even for DNS: tool calls go back over the client's own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolcell
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: toolcell
  policyTypes: [Egress]
