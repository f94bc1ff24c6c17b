//! Which processor runs a product.
//!
//! None is best for everything: the NPU wins a prompt's products, and loses a single token's, where its
//! fixed costs outweigh the arithmetic. So each driver is asked for a plan and its cost, and the plans are
//! ranked. The first that is healthy, and has the copy of the weight that it needs, wins. A missing copy is
//! built in the background while the next plan serves.
//!
//! Every processor that does not get the work leaves a [`Decline`], so that `status` can say why.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{CopyNeed, Decline, Description, Host, Plan, Residency, Shape};
use ork_tensor::Backend;

use crate::processor::{DeviceRequest, Processor};
use crate::service::Service;
use crate::store::{Wanted, Weight, WeightCopy};

/// Drivers keep their costs current, so a ranking is not trusted for long.
const RANKING_LIFETIME: Duration = Duration::from_secs(1);
const MAX_RANKINGS: usize = 1024;
/// How long a request that names a backend waits for it to be opened and tested.
pub const LONGEST_TEST: Duration = Duration::from_secs(60);

pub const COPY_PENDING: &str = "copy-pending";

/// Why some backends did not run an operation.
pub type Declines<'a> = Vec<(&'a Processor, Arc<Decline>)>;

pub struct Candidate<'a> {
    pub processor: &'a Processor,
    /// Names the device without keeping it open, since an idle session's ranking may last for days.
    pub generation: u64,
    pub simulated: bool,
    pub plan: Plan,
    pub only_by_name: Option<Arc<Decline>>,
    /// What to say of it when a cheaper plan runs.
    slower: Arc<Decline>,
    passed_over: Option<Arc<Decline>>,
}

/// Every backend's answer for one shape.
pub struct Ranking<'a> {
    /// Cheapest first. Ties go to the NPU, then to Vulkan.
    pub candidates: Vec<Rc<Candidate<'a>>>,
    pub declines: Declines<'a>,
    /// The time that the cheapest plan saves by having a copy of the weight.
    copy_saves: Duration,
}

pub struct Route<'a> {
    pub candidate: Rc<Candidate<'a>>,
    pub copy: Option<Arc<WeightCopy>>,
}

/// What is known of where an operation should run.
#[derive(Clone, Copy)]
pub enum Preference {
    Cheapest,
    /// This backend is the only one tried, and the caller waits for its copy of the weight.
    Named(Backend),
    /// This backend has another product of the same X. A small product is slower there alone, but
    /// would share that one's staging and jobs, so its copy is used if it is at hand.
    Beside(Backend),
}

/// One session's router. It keeps its own cache, so that a warm call contends with nobody.
pub struct Router<'a> {
    service: &'a Service,
    session: u64,
    rankings: HashMap<Shape, Ranking<'a>>,
    ranked_at: Instant,
    health_changes: u64,
}

impl<'a> Ranking<'a> {
    pub fn of(shape: &Shape, service: &'a Service) -> Self {
        let (mut candidates, mut declines) = (Vec::new(), Vec::new());
        for processor in &service.processors {
            match Candidate::all(shape, processor) {
                Ok(plans) => candidates.extend(plans),
                Err(why) => declines.push((processor, why)),
            }
        }
        candidates.sort_by_key(|candidate| (candidate.only_by_name.is_some(), candidate.plan.cost));
        let without_copy = candidates.iter().find(|candidate| candidate.plan.copy.is_none());
        let copy_saves = without_copy.map_or(Duration::ZERO, |other| {
            other.plan.cost.saturating_sub(candidates[0].plan.cost)
        });
        Self { candidates: candidates.into_iter().map(Rc::new).collect(), declines, copy_saves }
    }
}

impl<'a> Candidate<'a> {
    /// The copy that its plan needs, if any. See [`find_copy`].
    fn copy_of(
        &self,
        weight: &Arc<Weight>,
        service: &Service,
        waiting_session: Option<u64>,
    ) -> Result<Option<Arc<WeightCopy>>, Arc<Decline>> {
        let Some(need) = self.plan.copy else { return Ok(None) };
        find_copy(service, (self.processor, self.generation), need, weight, waiting_session)
            .map(Some)
    }

    /// The plan with a resident copy, and the one without if that is another.
    fn all(shape: &Shape, processor: &'a Processor) -> Result<Vec<Self>, Arc<Decline>> {
        let device = processor.device()?;
        let resident = device.driver.plan(shape, Residency::Resident)?;
        let per_call =
            resident.copy.and_then(|_| device.driver.plan(shape, Residency::PerCall).ok());
        let Description { only_by_name, simulated, .. } = device.driver.describe();
        let only_by_name = only_by_name.map(Arc::new);
        let size = format!("{} {}x{}x{}", shape.weight.ty, shape.m, shape.weight.k, shape.weight.n);
        let candidate = |plan: Plan| Self {
            processor,
            generation: device.generation,
            simulated,
            plan,
            only_by_name: only_by_name.clone(),
            slower: Decline::new(
                "slower",
                format!("{size} would take about {:.1?} with {}", plan.cost, plan.tactic),
            )
            .into(),
            passed_over: plan
                .passed_over
                .map(|why| Decline::new(why, format!("{size} ran with {}", plan.tactic)).into()),
        };
        Ok([resident].into_iter().chain(per_call).map(candidate).collect())
    }
}

impl<'a> Router<'a> {
    pub fn new(service: &'a Service, session: u64) -> Self {
        Self {
            service,
            session,
            rankings: HashMap::new(),
            ranked_at: Instant::now(),
            health_changes: 0,
        }
    }

    /// Finds a route, and adds to `declines` why each other backend is not it.
    ///
    /// A backend that is already in `declines` is passed by.
    pub fn route(
        &mut self,
        shape: &Shape,
        weight: &Arc<Weight>,
        preference: Preference,
        declines: &mut Declines<'a>,
    ) -> Option<Route<'a>> {
        let (service, now) = (self.service, Instant::now());
        let named = if let Preference::Named(backend) = preference { Some(backend) } else { None };
        if let Some(backend) = named {
            service.processor(backend).open_for_named_request(now + LONGEST_TEST);
        }
        let waiting_session = named.map(|_| self.session);
        let ranking = self.ranking(shape, now);
        weight.note_use(now, ranking.copy_saves);
        let failed = declines.len();
        let is_eligible = |processor: &Processor, declines: &Declines| {
            named.is_none_or(|backend| backend == processor.backend)
                && !has(&declines[..failed], processor)
        };
        for (processor, why) in &ranking.declines {
            if is_eligible(processor, declines) {
                declines.push((processor, Arc::clone(why)));
            }
        }
        let mut route = None;
        let beside =
            if let Preference::Beside(backend) = preference { Some(backend) } else { None };
        let goes_first =
            |it: &&Rc<Candidate>| beside == Some(it.processor.backend) && it.plan.copy.is_some();
        let all = ranking.candidates.iter();
        for candidate in all.clone().filter(goes_first).chain(all.filter(|it| !goes_first(it))) {
            let processor = candidate.processor;
            if !is_eligible(processor, declines) {
                continue;
            }
            let why = match (&candidate.only_by_name, &route) {
                (Some(why), _) if named.is_none() => Arc::clone(why),
                (_, Some(Route { candidate: chosen, .. }))
                    if chosen.processor.backend == processor.backend =>
                {
                    continue;
                }
                (_, Some(_)) => Arc::clone(&candidate.slower),
                (_, None) => match candidate.copy_of(weight, service, waiting_session) {
                    Err(why) => why,
                    Ok(copy) => {
                        route = Some(Route { candidate: Rc::clone(candidate), copy });
                        declines.extend(candidate.passed_over.clone().map(|why| (processor, why)));
                        continue;
                    }
                },
            };
            if !has(declines, processor) {
                declines.push((processor, why));
            }
        }
        route
    }

    /// The least time in which a backend that needs no naming would run a product.
    pub fn cheapest(&mut self, shape: &Shape) -> Option<Duration> {
        Some(self.ranking(shape, Instant::now()).candidates.first()?.plan.cost)
    }

    fn ranking(&mut self, shape: &Shape, now: Instant) -> &Ranking<'a> {
        let service = self.service;
        let health_changes = service.processors.iter().map(Processor::changes).sum();
        let is_stale =
            health_changes != self.health_changes || now - self.ranked_at > RANKING_LIFETIME;
        if is_stale || self.rankings.len() >= MAX_RANKINGS {
            self.rankings.clear();
            (self.ranked_at, self.health_changes) = (now, health_changes);
        }
        self.rankings.entry(*shape).or_insert_with(|| Ranking::of(shape, service))
    }
}

fn has(declines: &[(&Processor, Arc<Decline>)], processor: &Processor) -> bool {
    declines.iter().any(|(other, _)| other.backend == processor.backend)
}

/// A weight's copy on one generation of a device. A missing one is built now if a session waits for it,
/// and otherwise in the background.
pub fn find_copy(
    service: &Service,
    (processor, generation): (&Processor, u64),
    need: CopyNeed,
    weight: &Arc<Weight>,
    waiting_session: Option<u64>,
) -> Result<Arc<WeightCopy>, Arc<Decline>> {
    match weight.want_copy(processor.copy_key(generation, need)) {
        Wanted::Ready(copy) => return Ok(copy),
        Wanted::Refused(why) => return Err(why),
        _ if waiting_session.is_some() => {
            let host = Host::uninterrupted(service.cpu.workers());
            return processor.build_copy(
                &*processor.device()?,
                weight,
                need,
                &service.store,
                &host,
                waiting_session,
            );
        }
        Wanted::Missing => processor.ask(DeviceRequest::Build(Arc::downgrade(weight), need)),
        Wanted::Building => {}
    }
    Err(Decline::new(COPY_PENDING, "its copy of the weight is still being built").into())
}
