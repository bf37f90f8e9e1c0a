# A Job that has save_on_preemption, and is started again after any number of evictions.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # Start the next pod only once this one has saved and gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # An eviction is no failure of the job, so it does not count against backoffLimit.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      restartPolicy: Never
      # Time for two steps and a save.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-image
          # SIGTERM goes to the first process alone. A shell in its place must `exec` Python.
          command: [python, /app/train.py]
          workingDir: /data
          env:
            - name: TELEMETRY_RUN_NAME
              value: train
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        # The checkpoints and the telemetry must outlive the pod.
        - name: data
          persistentVolumeClaim:
            claimName: train
