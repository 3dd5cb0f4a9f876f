# A base. Your overlay names the image and supplies the token: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
labels:
  - pairs:
      app.kubernetes.io/name: toolcell
    includeSelectors: true
secretGenerator:
  - name: toolcell
    literals:
      - token= # The server refuses to start with an empty one, so no cluster gets a known token.
    options:
      disableNameSuffixHash: true # Clients read the same Secret, by name.
