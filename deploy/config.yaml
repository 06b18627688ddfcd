# A keyed server with ports apart for probes and metrics. See docs/production.md.
# Each key is a flag of `jumar serve`, as in vLLM's file.
model: Qwen/Qwen3-1.7B
served-model-name: qwen3
max-model-len: 8K

host: 0.0.0.0
port: 8000
management-port: 8001
metrics-port: 8002

api-key-file: /etc/jumar/secrets/keys
# ssl-certfile: /etc/jumar/secrets/tls.crt
# ssl-keyfile: /etc/jumar/secrets/tls.key

log-format: json
# otlp-traces-endpoint: grpc://localhost:4317
