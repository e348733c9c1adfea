# A team's set-up on one machine. docs/docker.md says what to put in .env.
name: roma-mcp

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: roma-mcp
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?Set S3_PASSWORD in .env}

x-environment: &environment
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
  ROMA_DATABASE_URL: postgresql://roma@postgres:5432/roma
  ROMA_STORAGE_URL: s3://roma
  ROMA_CLUSTER: "true"
  OTEL_EXPORTER_OTLP_ENDPOINT: http://mlflow:5000
  OTEL_EXPORTER_OTLP_HEADERS: x-mlflow-experiment-id=0

x-roma: &roma
  build: .
  init: true
  restart: unless-stopped
  env_file: .env # ROMA_MODEL, the provider's key, and any other setting.
  environment: *environment
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

services:
  server:
    <<: *roma
    environment:
      <<: *environment
      ROMA_TOKEN: ${ROMA_TOKEN:?Set ROMA_TOKEN in .env}
    ports: ["127.0.0.1:8765:8765"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/health')"]

  worker:
    <<: *roma
    command: [worker]
    stop_grace_period: 10m # As long as a worker drains.
    deploy: { replicas: 2 }

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: roma
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=roma]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Its other ports ask for no password, so only the S3 one faces the network.
    command: [server, -s3, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -master.peers=none]
    environment: *s3-keys
    volumes: [s3:/data]

  bucket:
    build: .
    restart: on-failure
    entrypoint:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3", "us-east-1")
        if not any(bucket["Name"] == "roma" for bucket in s3.list_buckets()["Buckets"]):
            s3.create_bucket(Bucket="roma")
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_MAX_ATTEMPTS: "10"
    depends_on: [s3]

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.11-slim
        RUN pip install --no-cache-dir mlflow==3.18.2 && useradd --create-home mlflow
        USER mlflow
        WORKDIR /home/mlflow
    restart: unless-stopped
    command: [mlflow, server, --host=0.0.0.0, "--allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000"]
    environment:
      MLFLOW_BACKEND_STORE_URI: sqlite:///mlflow.db
      MLFLOW_DISABLE_TELEMETRY: "true"
    ports: ["127.0.0.1:5000:5000"]
    volumes: [mlflow:/home/mlflow]

volumes:
  postgres:
  s3:
  mlflow:
