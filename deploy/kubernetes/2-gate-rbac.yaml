# Only for gate mode: lifting a scheduling gate is a change to the pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-gate
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: muster-gate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: muster-gate}
subjects:
  - {kind: ServiceAccount, name: muster, namespace: muster}
