# All the rights that a sweep needs. Apply this in the namespace of the Jobs, and add your own user to the subjects.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: servetune
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete] # a patch renews a Job's lease
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec] # carries the binary in, and the results out
    verbs: [create]
  - apiGroups: [""]
    resources: [events, resourcequotas] # they say why a Job waits; only `doctor` reads the quotas
    verbs: [list]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: servetune
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: servetune
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: servetune}
subjects:
  - {kind: ServiceAccount, name: servetune}
