//! The daemon's routes. All are read-only, and none takes a path or reads a file for the asker, so
//! no coredump can be served.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use tokio::net::TcpListener;
use tokio::runtime::Handle;

use super::board::Board;
use super::status::Status;
use super::{metrics, page};
use crate::corpus::{self, Corpus};
use crate::error::CannotRun;
use crate::findings::reports;

const STATUS_ROUTE: &str = "/status.json";
const FETCH_SECONDS: u64 = 5;

type Shared = State<Arc<Board>>;

pub fn start(address: SocketAddr, board: Arc<Board>, runtime: &Handle) -> Result<()> {
    let listener = runtime.block_on(TcpListener::bind(address)).map_err(|error| {
        CannotRun(format!("cannot listen on {address} ({error}): choose another with --listen"))
    })?;
    tracing::info!("listening on http://{}/", listener.local_addr()?);
    let routes = Router::new()
        .route(
            "/",
            get(async |State(board): Shared| reply(page::render(&board.status()).map(Html))),
        )
        .route(STATUS_ROUTE, get(async |State(board): Shared| Json(board.status())))
        .route("/healthz", get(health))
        .route("/metrics", get(scrape))
        .route("/findings/{id}", get(report))
        .with_state(board);
    runtime.spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

fn reply(made: Result<impl IntoResponse>) -> Response {
    made.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")))
        .into_response()
}

async fn health(State(board): Shared) -> (StatusCode, String) {
    let status = board.status();
    match status.reasons_not_healthy().as_slice() {
        [] => (StatusCode::OK, format!("ok\n{}\n", status.headline())),
        reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    }
}

async fn scrape(State(board): Shared) -> Response {
    let format = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    reply(metrics::render(&board.status()).map(|text| (format, text)))
}

/// It is made anew from the finding, since a stored `report.html` may have come from anywhere.
async fn report(State(board): Shared, Path(id): Path<String>) -> Response {
    let render = move || -> Result<Response> {
        let findings = Corpus::at(&board.config().corpus).scan()?.findings;
        let Some(stored) = findings.iter().find(|stored| stored.finding.id() == id) else {
            return Ok((StatusCode::NOT_FOUND, "no finding has this id\n").into_response());
        };
        let reports = reports::render(stored, &corpus::evidence_files(&stored.folder))?;
        Ok(Html(reports.html).into_response())
    };
    reply(tokio::task::spawn_blocking(render).await.unwrap_or_else(|error| Err(error.into())))
}

pub fn fetch_status(address: SocketAddr) -> Result<Status> {
    let request = minreq::get(format!("http://{address}{STATUS_ROUTE}"));
    let answer = request.with_timeout(FETCH_SECONDS).send().map_err(|error| {
        CannotRun(format!(
            "no stressd daemon answers at {address} ({error}): start one, or name its address with \
             --listen or its --config"
        ))
    })?;
    serde_json::from_slice(answer.as_bytes())
        .context(CannotRun(format!("what answers at {address} is no stressd daemon")))
}
