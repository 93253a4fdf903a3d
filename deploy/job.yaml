# Measures a service, and leaves its runs in PostgreSQL. docs/running.md says what to change.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evalkit
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 5Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: evalkit
spec:
  backoffLimit: 0  # a missed SLO is a result, and a second try would hide it
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # for the summary and the copy, after a SIGTERM
      automountServiceAccountToken: false
      enableServiceLinks: false  # a service named evalkit-db would add variables that begin like EVALKIT_DB
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: evalkit
          image: registry.example.com/evalkit:latest
          args:
            - perf
            - --url=http://my-model:8000
            - --parallel=8
            - --number=200
            - --name=nightly
            - --db=postgresql://evalkit@postgres:5432/perf
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef:
                  name: evalkit
                  key: postgres-password
          resources:
            # No limit on CPU: a throttled client is late, and that would be in the timings.
            requests:
              cpu: "2"
              memory: 1Gi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: data  # it outlives the pod, so a failed copy loses nothing
          persistentVolumeClaim:
            claimName: evalkit
        - name: tmp
          emptyDir: {}
