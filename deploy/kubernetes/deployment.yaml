apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolcell
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    spec:
      # The preStop pause, the drain, and time to answer the runs that outlast it.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      # Or a Service named toolcell would set TOOLCELL_PORT to tcp://..., which the server reads.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: toolcell
          image: toolcell
          env:
            - name: TOOLCELL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: toolcell
                  key: token
            - name: TOOLCELL_DRAIN_S
              value: "25"
          ports:
            - name: http
              containerPort: 8080
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
            limits:
              memory: 4Gi # The server admits runs by what is left of this.
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep:
                seconds: 5 # Nodes stop sending new connections here before the port closes.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: workspaces
              mountPath: /tmp
      volumes:
        - name: workspaces
          emptyDir:
            medium: Memory
