# Four hours for the first start, which downloads about 640 GiB and reads them twice.
- {op: replace, path: /spec/progressDeadlineSeconds, value: 14400}
- {op: replace, path: /spec/template/spec/containers/0/startupProbe/failureThreshold, value: 2880}
