//! What a benchmark found.

use serde::Serialize;

use super::Datatype;
use crate::show;

#[derive(Serialize)]
pub struct Report {
    pub subject: &'static str,
    pub ranks: usize,
    pub datatype: Option<Datatype>,
    pub in_place: bool,
    /// How rank 0 reaches the others.
    pub transports: Vec<String>,
    /// What the figures mean.
    pub method: &'static str,
    /// By size, and then by variant.
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub variant: String,
    pub latency_us: f64,
    pub bandwidth_gb_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bus_bandwidth_gb_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages_per_second: Option<f64>,
    pub algorithm: String,
    pub samples: usize,
}

impl Report {
    pub fn title(&self) -> String {
        let datatype = self.datatype.map(|datatype| format!(" of {datatype}")).unwrap_or_default();
        let place = if self.in_place { " in place" } else { "" };
        let (ranks, transports) = (show::counted(self.ranks, "rank"), self.transports.join(" and "));
        format!("{}{datatype}{place} on {ranks}, over {transports}", self.subject)
    }

    /// The rows of each size.
    pub fn sizes(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.bytes == b.bytes)
    }

    pub fn table(&self) -> String {
        let only = |wanted: bool, text: String| if wanted { text } else { String::new() };
        let rows = self.sizes().flat_map(|rows| {
            rows.iter().map(move |row| {
                [
                    show::bytes(row.bytes),
                    only(rows.len() > 1, row.variant.clone()),
                    format!("{:.*}", if row.latency_us < 0.1 { 3 } else { 2 }, row.latency_us),
                    only(row.bytes > 0, format!("{:.3}", row.bandwidth_gb_s)),
                    row.bus_bandwidth_gb_s
                        .filter(|_| row.bytes > 0)
                        .map(|bus| format!("{bus:.3}"))
                        .unwrap_or_default(),
                    row.messages_per_second.map(|rate| format!("{rate:.0}")).unwrap_or_default(),
                    only(rows.len() > 1, format!("{:.2}", rows[0].latency_us / row.latency_us)),
                    row.algorithm.clone(),
                ]
            })
        });
        let headings = [
            ">size",
            "variant",
            ">latency (us)",
            ">bandwidth (GB/s)",
            ">bus (GB/s)",
            ">messages/s",
            ">speed-up",
            "algorithm",
        ];
        format!("{}\n\n{}\n\n{}", self.title(), show::table(headings, rows), self.method)
    }
}
