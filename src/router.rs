//! Which device runs an operation: the healthy one with the cheapest plan whose weight is at hand.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{CopyNeed, Decline, Description, Host, Plan, Residency, Shape};
use ork_tensor::Backend;

use crate::backend::{Job, Lane};
use crate::modelled;
use crate::service::Service;
use crate::store::{Copy, Wanted, Weight};

/// Drivers keep their costs current, so a ranking is not trusted for long.
const RANKING_LIFETIME: Duration = Duration::from_secs(1);
const MAX_RANKINGS: usize = 1024;
/// How long a request that names a backend waits for it to be opened and tested.
pub const SETTLE: Duration = Duration::from_secs(60);

pub const COPY_PENDING: &str = "copy-pending";

/// Why some backends did not run an operation.
pub type Declines<'a> = Vec<(&'a Lane, Arc<Decline>)>;

pub struct Candidate<'a> {
    pub lane: &'a Lane,
    /// Names the device without keeping it open, since an idle session's ranking may last for days.
    pub opening: u64,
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
    pub copy: Option<Arc<Copy>>,
}

/// What is known of where an operation should run.
#[derive(Clone, Copy)]
pub enum Wish {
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
        for lane in &service.lanes {
            match Candidate::all(shape, lane, service.stand_in.is_some()) {
                Ok(plans) => candidates.extend(plans),
                Err(why) => declines.push((lane, why)),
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
    ) -> Result<Option<Arc<Copy>>, Arc<Decline>> {
        let Some(need) = self.plan.copy else { return Ok(None) };
        find_copy(service, (self.lane, self.opening), need, weight, waiting_session).map(Some)
    }

    /// The plan with a resident copy, and the one without if that is another.
    fn all(
        shape: &Shape,
        lane: &'a Lane,
        is_board_simulated: bool,
    ) -> Result<Vec<Self>, Arc<Decline>> {
        let device = lane.device()?;
        let mut resident = device.driver.plan(shape, Residency::Resident)?;
        // A simulated NPU's costs are a board's, so they compare only with that board's CPU.
        if is_board_simulated && lane.backend == Backend::Cpu {
            resident.cost = Duration::from_secs_f64(modelled::product(shape).streamed_seconds());
        }
        let per_call =
            resident.copy.and_then(|_| device.driver.plan(shape, Residency::PerCall).ok());
        let Description { only_by_name, simulated, .. } = device.driver.describe();
        let only_by_name = only_by_name.map(Arc::new);
        let size = format!("{} {}x{}x{}", shape.weight.ty, shape.m, shape.weight.k, shape.weight.n);
        let candidate = |plan: Plan| Self {
            lane,
            opening: device.opening,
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
        wish: Wish,
        declines: &mut Declines<'a>,
    ) -> Option<Route<'a>> {
        let (service, now) = (self.service, Instant::now());
        let named = if let Wish::Named(backend) = wish { Some(backend) } else { None };
        if let Some(backend) = named {
            service.lane(backend).settle_for_named_request(now + SETTLE);
        }
        let waiting_session = named.map(|_| self.session);
        let ranking = self.ranking(shape, now);
        weight.note_use(now, ranking.copy_saves);
        let failed = declines.len();
        let is_eligible = |lane: &Lane, declines: &Declines| {
            named.is_none_or(|backend| backend == lane.backend) && !has(&declines[..failed], lane)
        };
        for (lane, why) in &ranking.declines {
            if is_eligible(lane, declines) {
                declines.push((lane, Arc::clone(why)));
            }
        }
        let mut route = None;
        let beside = if let Wish::Beside(backend) = wish { Some(backend) } else { None };
        let goes_first =
            |it: &&Rc<Candidate>| beside == Some(it.lane.backend) && it.plan.copy.is_some();
        let all = ranking.candidates.iter();
        for candidate in all.clone().filter(goes_first).chain(all.filter(|it| !goes_first(it))) {
            let lane = candidate.lane;
            if !is_eligible(lane, declines) {
                continue;
            }
            let why = match (&candidate.only_by_name, &route) {
                (Some(why), _) if named.is_none() => Arc::clone(why),
                (_, Some(Route { candidate: chosen, .. }))
                    if chosen.lane.backend == lane.backend =>
                {
                    continue;
                }
                (_, Some(_)) => Arc::clone(&candidate.slower),
                (_, None) => match candidate.copy_of(weight, service, waiting_session) {
                    Err(why) => why,
                    Ok(copy) => {
                        route = Some(Route { candidate: Rc::clone(candidate), copy });
                        declines.extend(candidate.passed_over.clone().map(|why| (lane, why)));
                        continue;
                    }
                },
            };
            if !has(declines, lane) {
                declines.push((lane, why));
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
        let health_changes = service.lanes.iter().map(Lane::changes).sum();
        let is_stale =
            health_changes != self.health_changes || now - self.ranked_at > RANKING_LIFETIME;
        if is_stale || self.rankings.len() >= MAX_RANKINGS {
            self.rankings.clear();
            (self.ranked_at, self.health_changes) = (now, health_changes);
        }
        self.rankings.entry(*shape).or_insert_with(|| Ranking::of(shape, service))
    }
}

fn has(declines: &[(&Lane, Arc<Decline>)], lane: &Lane) -> bool {
    declines.iter().any(|(other, _)| other.backend == lane.backend)
}

/// A weight's copy on one opening of a device. A missing one is built now if a session waits for it,
/// and otherwise in the background.
pub fn find_copy(
    service: &Service,
    (lane, opening): (&Lane, u64),
    need: CopyNeed,
    weight: &Arc<Weight>,
    waiting_session: Option<u64>,
) -> Result<Arc<Copy>, Arc<Decline>> {
    match weight.want_copy(lane.copy_key(opening, need)) {
        Wanted::Ready(copy) => return Ok(copy),
        Wanted::Refused(why) => return Err(why),
        _ if waiting_session.is_some() => {
            let host = Host::uninterrupted(service.cpu.workers());
            return lane.build_copy(
                &*lane.device()?,
                weight,
                need,
                &service.store,
                &host,
                waiting_session,
            );
        }
        Wanted::Missing => lane.ask(Job::Build(Arc::downgrade(weight), need)),
        Wanted::Building => {}
    }
    Err(Decline::new(COPY_PENDING, "its copy of the weight is still being built").into())
}
