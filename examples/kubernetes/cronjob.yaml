# A nightly sweep from inside the cluster. Its Job fails if capacity has dropped against the first night that had a winner.
# Apply role.yaml first. The claim holds the results, and these files of yours: bin/servetune, bin/kubectl, nightly.yaml
# and the manifest that it names. Leave `context` out of nightly.yaml.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: servetune-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: servetune
          restartPolicy: Never
          terminationGracePeriodSeconds: 90 # to delete the sweep's own Jobs
          containers:
            - name: servetune
              image: buildpack-deps:stable-curl # any with glibc, a shell and the usual root certificates
              workingDir: /work
              command:
                - sh
                - -c
                - |
                  export PATH=/work/bin:$PATH
                  runs=results/nightly
                  if [ ! -L $runs/reference ] && [ -L $runs/latest ]; then
                    ln -s "$(readlink $runs/latest)" $runs/reference
                  fi
                  [ ! -L $runs/reference ] || set -- --compare-to $runs/reference
                  exec servetune run nightly.yaml --set name=nightly "$@"
              resources:
                requests: {cpu: 250m, memory: 512Mi}
              volumeMounts:
                - {name: work, mountPath: /work}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: servetune}
