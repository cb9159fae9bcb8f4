# One sandbox and its broker. They are separate pods, because a NetworkPolicy cannot tell the containers of one apart.
# Your network plugin must enforce NetworkPolicy. docs/running.md has the commands that make the secrets named here.
apiVersion: v1
kind: Namespace
metadata:
  name: sandbox
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nothing-else, namespace: sandbox}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# Not even DNS, which could carry data out. The sandbox finds the broker by a variable.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: sandbox, namespace: sandbox}
spec:
  podSelector: {matchLabels: {app: sandbox}}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: egress-broker}}}]
      ports: [{port: 3128, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: egress-broker, namespace: sandbox}
spec:
  podSelector: {matchLabels: {app: egress-broker}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: sandbox}}}]
      ports: [{port: 3128, protocol: TCP}]
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: 9090, protocol: TCP}]
  egress: [{}] # its policy decides
---
apiVersion: v1
kind: ConfigMap
metadata: {name: egress-policy, namespace: sandbox}
data:
  policy.yaml: |
    version: 1
    include: [preset:github]
    credentials:
      github: {from: {file: /secrets/github}, hosts: [api.github.com, github.com], env: GITHUB_TOKEN}
---
apiVersion: v1
kind: Service
metadata: {name: egress-broker, namespace: sandbox}
spec:
  selector: {app: egress-broker}
  ports: [{name: proxy, port: 3128}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: egress-broker, namespace: sandbox}
spec:
  replicas: 1 # budgets belong to the process
  strategy: {type: Recreate}
  selector: {matchLabels: {app: egress-broker}}
  template:
    metadata: {labels: {app: egress-broker}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: broker
          image: egress-broker # built from this repository's Dockerfile
          args:
            - serve
            - --policy=/policy/policy.yaml
            - --listen=0.0.0.0:3128
            - --admin=0.0.0.0:9090
            - --state-dir=/tmp/state
            - --ca-cert=/ca/tls.crt
            - --ca-key=/ca/tls.key
          env:
            - name: EGRESS_BROKER_TOKEN
              valueFrom: {secretKeyRef: {name: egress-proxy-token, key: token}}
          ports: [{name: proxy, containerPort: 3128}, {name: admin, containerPort: 9090}]
          # Not /readyz: a broker that denies everything should stay reachable, and say why.
          readinessProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 6}
          resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: ca, mountPath: /ca, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: policy, configMap: {name: egress-policy}}
        - {name: secrets, secret: {secretName: egress-secrets}}
        - {name: ca, secret: {secretName: egress-ca}}
        - {name: tmp, emptyDir: {sizeLimit: 5Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sandbox, namespace: sandbox}
spec:
  replicas: 1
  selector: {matchLabels: {app: sandbox}}
  template:
    metadata: {labels: {app: sandbox}}
    spec:
      # runtimeClassName: kata, to make it a microVM
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10002, seccompProfile: {type: RuntimeDefault}}
      # Writes the variables that the code needs, and waits until the NetworkPolicy has taken hold of this pod.
      initContainers:
        - name: prepare
          image: egress-broker
          command:
            - sh
            - -ec
            - |
              egress-broker env --policy /policy/policy.yaml --ca-path /ca/ca.pem \
                --proxy-url "http://$EGRESS_BROKER_SERVICE_HOST:3128" > /environment/variables
              while python3 -c 'import os, socket; socket.create_connection((os.environ["KUBERNETES_SERVICE_HOST"], 443), 3)' 2>/dev/null
              do echo "the API server can still be reached, so NetworkPolicy is not in force"; sleep 1; done
          env:
            - name: EGRESS_BROKER_TOKEN
              valueFrom: {secretKeyRef: {name: egress-proxy-token, key: token}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: environment, mountPath: /environment}
      containers:
        - name: code
          image: buildpack-deps:curl # your own
          command: [sh, -c, ". /environment/variables && exec sleep infinity"]
          resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: environment, mountPath: /environment, readOnly: true}
            - {name: ca, mountPath: /ca, readOnly: true}
      volumes:
        - {name: policy, configMap: {name: egress-policy}}
        - {name: environment, emptyDir: {}}
        - {name: ca, secret: {secretName: egress-ca, items: [{key: tls.crt, path: ca.pem}]}} # never its key
