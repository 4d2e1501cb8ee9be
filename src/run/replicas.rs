//! Several servers of one candidate under equal load, as on a node in production. The first is the one measured.

use std::cell::Cell;

use futures_util::future::{join_all, try_join_all};

use crate::domain::{
    Candidate, Fault, GpuUse, Measurement, Server, ServerInfo, TrialPlan, Variant, Watch, mix,
};

/// Never empty.
pub struct Replicas<S>(pub Vec<S>);

impl<S: Server> Server for Replicas<S> {
    async fn start(&mut self, candidate: &Candidate) -> Result<ServerInfo, Fault> {
        Ok(
            try_join_all(self.0.iter_mut().map(|server| server.start(candidate)))
                .await?
                .swap_remove(0),
        )
    }

    async fn start_shared(&mut self, launch: &Candidate) -> Result<ServerInfo, Fault> {
        let starts = self.0.iter_mut().map(|server| server.start_shared(launch));
        Ok(try_join_all(starts).await?.swap_remove(0))
    }

    async fn set_limits(&mut self, variant: Variant) -> Result<(), Fault> {
        try_join_all(self.0.iter_mut().map(|server| server.set_limits(variant)))
            .await
            .map(drop)
    }

    async fn probe(&mut self, workload: usize) -> Result<(), Fault> {
        try_join_all(self.0.iter_mut().map(|server| server.probe(workload)))
            .await
            .map(drop)
    }

    async fn reset(&mut self) -> Result<(), Fault> {
        try_join_all(self.0.iter_mut().map(Server::reset))
            .await
            .map(drop)
    }

    async fn run(&mut self, plan: &TrialPlan, watch: Watch<'_>) -> Result<Measurement, Fault> {
        let (first, others) = self.0.split_at_mut(1);
        let over = &Cell::new(false);
        let measured = async {
            let measurement = first[0].run(plan, watch).await;
            over.set(true);
            measurement
        };
        let loaded = others.iter_mut().zip(1..).map(async |(server, replica)| {
            let own_arrivals = TrialPlan {
                seed: mix(plan.seed, replica),
                ..*plan
            };
            server
                .run(&own_arrivals, &mut |so_far| {
                    over.get() || so_far.elapsed_s > plan.max_s
                })
                .await
        });
        Ok(tokio::try_join!(measured, try_join_all(loaded))?.0)
    }

    async fn profile(&mut self, on: bool) -> Result<(), Fault> {
        self.0[0].profile(on).await
    }

    async fn score(&mut self) -> Result<Result<f64, String>, Fault> {
        self.0[0].score().await
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.0.iter_mut().flat_map(Server::take_warnings).collect()
    }

    fn gpu_use(&self) -> Option<GpuUse> {
        self.0[0].gpu_use()
    }

    async fn stop(&mut self) -> Option<GpuUse> {
        join_all(self.0.iter_mut().map(Server::stop))
            .await
            .swap_remove(0)
    }
}
