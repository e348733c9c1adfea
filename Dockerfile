FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY engine engine
COPY toolkits toolkits
COPY server server
RUN uv venv /opt/roma && uv pip install --python /opt/roma --constraint constraints.txt ".[all]"

FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends git && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home roma && install -d -o roma -m 700 /data
COPY --from=build /opt/roma /opt/roma
ENV PATH=/opt/roma/bin:$PATH ROMA_HOME=/data
USER 10001
WORKDIR /data
EXPOSE 8765
ENTRYPOINT ["roma-mcp"]
CMD ["serve", "--http", "--host", "0.0.0.0"]
